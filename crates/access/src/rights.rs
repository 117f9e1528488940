//! The roles, each with what it is confined to.

use std::fmt;

use allotment_proto::{Invalid, check, pb};
use allotment_resources::Name;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rights {
    Operator,
    Viewer,
    /// An empty `user` may act for any user of the tenant.
    Launcher {
        tenant: Name,
        user: Name,
    },
    /// A launcher of any tenant: another user of the machine of a broker without credentials. No token or
    /// certificate carries it.
    LocalUser {
        user: Name,
    },
    Agent {
        node: Name,
    },
    /// `nodes` is a pattern.
    Join {
        nodes: Name,
    },
}

const ROLES: [(&str, pb::CallerRole); 5] = [
    ("operator", pb::CallerRole::Operator),
    ("viewer", pb::CallerRole::Viewer),
    ("launcher", pb::CallerRole::Launcher),
    ("agent", pb::CallerRole::Agent),
    ("join", pb::CallerRole::Join),
];

impl Rights {
    /// A limit that the role cannot have is an error, since dropping it would grant more than was meant.
    pub fn check(rights: &pb::Rights) -> Result<Self, Invalid> {
        let (tenant, user) =
            (check::optional_name("tenant", &rights.tenant)?, check::optional_name("user", &rights.user)?);
        let checked = match check::known("role", rights.role)? {
            pb::CallerRole::Operator => Self::Operator,
            pb::CallerRole::Viewer => Self::Viewer,
            pb::CallerRole::Launcher => Self::Launcher {
                tenant: if tenant.is_empty() { check::DEFAULT_TENANT } else { tenant },
                user,
            },
            pb::CallerRole::Agent => Self::Agent { node: check::name("node", &rights.node)? },
            pb::CallerRole::Join => Self::Join { nodes: check::name("node", &rights.node)? },
            _ => return Err(unknown_role()),
        };
        let kept = pb::Rights::from(&checked);
        for (field, given, kept) in [
            ("tenant", &rights.tenant, kept.tenant),
            ("user", &rights.user, kept.user),
            ("node", &rights.node, kept.node),
        ] {
            if !given.is_empty() && kept.is_empty() {
                return Err(Invalid::new(
                    field,
                    format_args!("does not go with the role {}", checked.role()),
                ));
            }
        }
        Ok(checked)
    }

    /// As a broker describes its caller. Only there does a launcher without a tenant mean one of any tenant.
    pub fn reported(rights: &pb::Rights) -> Result<Self, Invalid> {
        Ok(match Self::check(rights)? {
            Self::Launcher { user, .. } if rights.tenant.is_empty() => Self::LocalUser { user },
            checked => checked,
        })
    }

    /// With the role as a word, in any letter case.
    pub fn from_words(role: &str, tenant: &str, user: &str, node: &str) -> Result<Self, Invalid> {
        let known = ROLES.iter().find(|(word, _)| word.eq_ignore_ascii_case(role.trim()));
        let role = known.ok_or_else(unknown_role)?.1;
        Self::check(&message(role, tenant, user, node))
    }

    pub fn role(&self) -> &'static str {
        let role = pb::Rights::from(self).role();
        ROLES.iter().find(|(_, known)| *known == role).expect("every role has a word").0
    }

    pub fn may_speak_for(&self, name: &str) -> bool {
        matches!(self, Self::Operator) || matches!(self, Self::Agent { node } if node == name)
    }

    pub fn may_join_as(&self, name: &str) -> bool {
        matches!(self, Self::Operator)
            || matches!(self, Self::Join { nodes } if wildmatch::WildMatch::new(nodes).matches(name))
    }
}

fn unknown_role() -> Invalid {
    Invalid::new("role", format_args!("must be one of {}", ROLES.map(|(word, _)| word).join(", ")))
}

impl From<&Rights> for pb::Rights {
    fn from(rights: &Rights) -> Self {
        let (role, tenant, user, node) = match rights {
            Rights::Operator => (pb::CallerRole::Operator, "", "", ""),
            Rights::Viewer => (pb::CallerRole::Viewer, "", "", ""),
            Rights::Launcher { tenant, user } => (pb::CallerRole::Launcher, &**tenant, &**user, ""),
            Rights::LocalUser { user } => (pb::CallerRole::Launcher, "", &**user, ""),
            Rights::Agent { node } => (pb::CallerRole::Agent, "", "", &**node),
            Rights::Join { nodes } => (pb::CallerRole::Join, "", "", &**nodes),
        };
        message(role, tenant, user, node)
    }
}

/// Not a literal, since the message is `#[non_exhaustive]` in a build of the client alone.
fn message(role: pb::CallerRole, tenant: &str, user: &str, node: &str) -> pb::Rights {
    let mut rights = pb::Rights::default();
    rights.set_role(role);
    (rights.tenant, rights.user, rights.node) = (tenant.into(), user.into(), node.into());
    rights
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator => write!(f, "an operator"),
            Self::Viewer => write!(f, "a viewer"),
            Self::Launcher { tenant, user } if user.is_empty() => {
                write!(f, "a launcher of tenant {tenant:?}")
            }
            Self::Launcher { tenant, user } => write!(f, "a launcher of tenant {tenant:?}, as user {user:?}"),
            Self::LocalUser { user } => write!(f, "a launcher of any tenant, as user {user:?}"),
            Self::Agent { node } => write!(f, "the agent of node {node:?}"),
            Self::Join { nodes } => write!(f, "a join token for nodes {nodes:?}"),
        }
    }
}
