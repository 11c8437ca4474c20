"""The decoder, its loss and its Hugging Face form."""
