"""The search for the optimum of any mean function and family, on the device."""
