minutes: 15
