"""The native back end: scheduler, KV blocks, model, weights and sampling."""
