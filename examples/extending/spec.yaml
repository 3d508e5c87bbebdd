env: {id: lab/corridor, options: {length: 8}}
steps: 3000
teachers:
  - {kind: lab/stubborn, options: {action: 1}}
agents:
  trust: {}
  clipped: {algorithm: lab/clipped, options: {limit: 1}}
