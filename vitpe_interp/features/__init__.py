"""Units of the model: neurons, sparse features, and the tokens that go wrong."""
