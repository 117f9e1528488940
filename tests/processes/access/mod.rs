//! Who may call a broker.
