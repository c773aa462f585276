"""GAKer: generators that make a source image read as any target image."""
