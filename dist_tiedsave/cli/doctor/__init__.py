"""`dist-tiedsave doctor`: a small save and resume on the user's own devices, network and folder."""
