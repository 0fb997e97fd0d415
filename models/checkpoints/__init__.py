"""Reading a safetensors checkpoint into a model that was built on the meta device."""
