{ global: fi_prov_ini; local: *; };
