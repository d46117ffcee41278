"""The part swap and its three controls, for any image and boxes."""

from routelens.parts.swap import blank_parts, paste_donor, paste_in_place, swap_parts

__all__ = ["blank_parts", "paste_donor", "paste_in_place", "swap_parts"]
