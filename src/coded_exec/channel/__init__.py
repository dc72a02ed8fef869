"""How the master and its workers talk: frames, the handshake and the transports."""
