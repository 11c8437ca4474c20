minutes: 60
