"""What differs between SGLang's releases. It is found by probing, never by version number."""
