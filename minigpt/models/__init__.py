"""Creating a `LanguageModel` from a checkpoint, a foreign state dict, the Hub or an `nn.Module`."""
