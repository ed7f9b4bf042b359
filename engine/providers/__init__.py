"""Model providers: routing of "provider/model" references, chat requests and pricing."""
