//! The kinds of lock store, and the URL schemes that name them.

#[derive(Clone, Copy)]
pub enum StoreKind {
    Redis,
    MySql,
    Postgres,
}

impl StoreKind {
    pub const SCHEMES: [(&str, Self); 7] = [
        ("redis", Self::Redis),
        ("rediss", Self::Redis),
        ("redis+unix", Self::Redis),
        ("mysql", Self::MySql),
        ("mariadb", Self::MySql),
        ("postgres", Self::Postgres),
        ("postgresql", Self::Postgres),
    ];
}
