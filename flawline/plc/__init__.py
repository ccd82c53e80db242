"""Bridges from a daemon to a PLC, over Modbus TCP and OPC UA."""
