minutes: 480
