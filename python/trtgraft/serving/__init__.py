"""The inference server behind ``trtgraft serve``. Its interface is HTTP, not these modules."""
