"""Train loaders that go on at the same sample after a resume, also with other ranks or another batch size."""
