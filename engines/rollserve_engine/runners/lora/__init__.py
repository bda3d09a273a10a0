"""LoRA adapters that each request chooses for itself, in one batch. Imported only under `option.enable_lora`."""
