"""SGLang as every model family sees it. Releases are told apart by probing, never by number."""
