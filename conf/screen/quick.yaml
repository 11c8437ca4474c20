minutes: 2
