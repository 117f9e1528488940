//! What a request means, as one number, which tells a retry from another request with the same key.
//!
//! It is stored, so it must not change between releases. A field at its default adds nothing to it, so a new
//! field changes it only for the requests that set that field.

use serde::Serialize;

use crate::{Demand, Layout, Need, Part, ResourceRequest};

/// Declares a struct whose fields are stored in order, and each of which counts in a fingerprint.
macro_rules! fingerprinted {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$doc:meta])* pub $field:ident: $kind:ty,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name { $($(#[$doc])* pub $field: $kind,)* }

        impl $name {
            pub(crate) fn describe(&self, meaning: &mut crate::fingerprint::Meaning) {
                $(meaning.add(stringify!($field), &self.$field);)*
            }
        }
    };
}
pub(crate) use fingerprinted;

/// Named values, in MessagePack.
pub(crate) struct Meaning(Vec<u8>);

impl Meaning {
    pub fn add<T: Serialize + Default + PartialEq>(&mut self, name: &str, value: &T) {
        if *value != T::default() {
            rmp_serde::encode::write(&mut self.0, &(name, value)).expect("plain data encodes into memory");
        }
    }

    fn add_demand(&mut self, demand: &Demand, processes: u64, omits_cpu: bool) {
        self.add("processes", &processes);
        // Only beside GPUs can a tenant's default take the place of one CPU.
        self.add("omits_cpu", &(omits_cpu && demand.gpu.is_some()));
        if demand.gpu.as_ref().is_none_or(|gpu| gpu.models.is_empty()) {
            return demand.describe(self);
        }
        let mut demand = demand.clone();

        if let Some(gpu) = &mut demand.gpu {
            let mut models: Vec<_> = gpu.models.iter().map(|it| it.to_ascii_lowercase().into()).collect();
            models.sort();
            models.dedup();
            gpu.models = models.into();
        }
        demand.describe(self);
    }
}

impl ResourceRequest {
    /// The same for every way of writing the request. Its rules must be spelled in one way already.
    pub fn fingerprint(&self) -> u64 {
        /// Holds a usual request.
        const USUAL_BYTES: usize = 256;
        let Self { need, pools, terms, rules, omits_cpu, claim_pid } = self;
        let mut meaning = Meaning(Vec::with_capacity(USUAL_BYTES));
        match need {
            Need::NoNode => {}
            Need::Node(demand) => meaning.add_demand(demand, 1, omits_cpu & 1 == 1),
            Need::Parts(set) => {
                meaning.add("all_within", &set.within.as_ref().filter(|_| set.parts.len() > 1));
                for (at, Part { demand, processes, layout, within }) in set.parts.iter().enumerate() {
                    meaning.add_demand(demand, *processes, omits_cpu >> at & 1 == 1);
                    meaning.add("layout", &Some(layout).filter(|it| *processes > 1 && **it != Layout::Pack));
                    meaning.add("within", within);
                }
            }
        }
        meaning.add("pools", pools);
        terms.describe(&mut meaning);
        let mut rules: Vec<_> = rules.iter().collect();
        rules.sort_by_key(|rule| &rule.rule_configuration_name);
        meaning.add("rules", &rules);
        meaning.add("claim_pid", claim_pid);
        // Nobody gains by a collision, which only gives callers their own earlier grant.
        xxhash_rust::xxh3::xxh3_64(&meaning.0)
    }
}
