"""Models to test and learn with. The rest of the package never imports them."""

from jaxsched.reference.mixture import GaussianMixture
from jaxsched.reference.pretrained import fetch, load_unet
from jaxsched.reference.unet import UNet

__all__ = ["GaussianMixture", "UNet", "fetch", "load_unet"]
