# An encoder of SigLIP so400m's size at 224 pixels, before Llama 3.1 8B.
defaults:
  - llama3_1_8b
image_size: 224
patch_size: 14
vision_layers: 27
vision_hidden: 1152
vision_heads: 16
vision_ffn: 4304
context: 320
