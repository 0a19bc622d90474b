//! The one record of a whole fleet. It shows when the store has lost data, and holds `pause --all`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::format::Record;
use crate::model::FleetPause;

/// One life of the store's data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    /// When the record was found missing: at the fleet's first use, or because its table or its Redis had been emptied.
    pub created: Timestamp,
    /// The same, or when another Redis process was last found to have taken over.
    pub since: Timestamp,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetRecord {
    pub epoch: Option<Epoch>,
    server_id: Option<String>,
    /// A host remembers an earlier epoch, so leases may have been lost.
    pub has_lost_leases: bool,
    /// The claims on earlier slots have been lost.
    pub claims_from: Option<Timestamp>,
    /// The latest one. It is kept after it has ended, so that the slots in it do not count as missed.
    pub pause: Option<FleetPause>,
}

/// What a server says of itself. See [`crate::store::backend::ReadResult`].
#[derive(Clone, Default)]
pub struct Server {
    pub id: Option<String>,
    pub restarted_at: Option<Timestamp>,
    pub is_volatile: bool,
}

impl Record for FleetRecord {
    const KIND: &str = "fleet";

    /// Its absence would look like a loss of data.
    fn keep_until(&self, _: Timestamp) -> i64 {
        Timestamp::MAX.as_second()
    }
}

impl FleetRecord {
    /// Begins a new epoch if the record is missing or the server is another. `remembered` is the one that this process
    /// last saw.
    pub fn follow(&mut self, server: &Server, remembered: Option<Epoch>, now: Timestamp) {
        let is_new = self.epoch.is_none();
        let epoch = self.epoch.get_or_insert(Epoch { created: now, since: now });
        if !is_new && self.server_id != server.id {
            epoch.since = now;
            // With no uptime to go by, it may have restarted just now.
            self.has_lost_leases = server.restarted_at.is_none();
            if self.has_lost_leases && server.is_volatile {
                self.claims_from = Some(now);
            }
        }
        self.server_id.clone_from(&server.id);
        if let Some(remembered) = remembered {
            self.has_lost_leases |= remembered.since != epoch.since;
            if remembered.created != epoch.created {
                self.claims_from = self.claims_from.max(Some(epoch.created));
            }
        }
    }
}
