"""`fuse_head`: a model's output module returns logits that a loss can use without computing them.

The module is called where the model calls it, with all its hooks. Only `F.linear` inside it is put
off. Its result remembers the cheap operations that follow, and any other operation computes it.
"""
