"""A folder of documents becomes clean text, a tokenizer and token shards."""
