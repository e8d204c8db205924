"""A simulated accelerator: `sim` with its backend `simccl`, or torch's own `cuda` or `xpu`.

It reaches the rest of the package through the porting hooks alone, as a vendor's plugin would.
"""
