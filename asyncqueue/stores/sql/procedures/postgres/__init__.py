"""Every verb of a running system as a PL/pgSQL routine. The files in `sql/` mirror Redis's Lua."""
