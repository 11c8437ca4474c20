# A vision encoder, a projector and a decoder, small enough for a CPU.
layers: 2
hidden: 64
image_size: 64
patch_size: 16
vision_layers: 2
vision_hidden: 64
vision_heads: 2
vision_ffn: 256
