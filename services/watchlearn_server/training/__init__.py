"""The interaction loop, evaluation, teachers and training sessions."""
