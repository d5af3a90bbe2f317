"""The cranial cavity, vessel classes and tissue attenuation."""
