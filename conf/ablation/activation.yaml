gelu: [model.activation=gelu]
