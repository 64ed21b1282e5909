"""Everything that needs Lightning: the module, the data, the callbacks and the recipes."""
