"""The callbacks for a `Trainer`, one file a class."""
