"""The ``"fillops"`` backend of ``torch.compile``. Only ``torch.compile`` imports it, since it loads Dynamo."""
