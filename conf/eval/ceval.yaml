name: ceval
