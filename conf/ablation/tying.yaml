tied: [model.tied=true]
