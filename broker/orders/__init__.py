"""Gets orders to glideins' collectors. Only a worker may import `collector`, which loads the bindings."""
