"""The text front end: decoding, normalization, segmentation, alignment and tokenization."""
