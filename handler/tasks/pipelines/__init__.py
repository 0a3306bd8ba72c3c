"""Tasks that one of transformers' pipelines carries out."""
