"""Social bandits (Martinez, Frank and Haber 2024): simulation, solvers, estimators and fitting."""
