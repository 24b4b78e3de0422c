"""The plugin on vLLM's own classes. `make test-vllm` runs these."""
