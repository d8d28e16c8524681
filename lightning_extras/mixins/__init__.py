"""The mixins for a `LightningModule`, one file a class."""
