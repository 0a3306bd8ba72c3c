"""Between text and tokens: chat templates, the detokenizer, grammars and generation defaults."""
