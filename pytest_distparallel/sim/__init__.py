"""A simulated accelerator, `sim`, and its backend, `simccl`, which keeps NCCL's rules.

It reaches the rest of the package through the porting hooks alone, as a vendor's plugin would.
What it needs of torch's private names is in loading.py.
"""
