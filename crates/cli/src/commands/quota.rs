//! `allot quota`: tenants' limits and defaults.

use allotment_client::{Error, QuotaChange, pb};
use allotment_resources::text::printable;

use crate::{
    args::{
        connect::ClientArgs,
        flags,
        quota::{self, QuotaArgs},
    },
    exit::bad_input,
    print::{
        hint, human,
        json::{self, Json},
        output, table,
    },
};

const EXAMPLES: &str = "\
The tenant '*' gives every tenant what its own quota leaves unset. Live allocations stand, whatever changes.

Examples:
  allot quota set vision --gpus 16 --memory 2T --max-walltime 48h --weight 2 --borrow
  allot quota set '*' --default-walltime 1h --cpus-per-gpu 8 --max-priority 0
  allot quota set vision --per-user --gpus 4
  allot quota set '*' --booked --gpus 8 --allocations 2 --max-booking 24h
  allot quota set vision --unset gpus,pool.matlab,per-user.gpus
  allot quota list
  allot quota remove vision";

const HEADER: [&str; 5] = ["TENANT", "SHARE", "HOLDS", "BORROWED", "QUOTA"];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, arg_required_else_help = true)]
pub struct Args {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the life of the program")]
enum Action {
    /// Change some of a tenant's quota; the rest stays
    #[command(after_help = EXAMPLES)]
    Set {
        /// The tenant, or '*'
        #[arg(value_parser = flags::text)]
        tenant: String,
        /// Unset these first: names of the flags below, resource.NAME, pool.NAME, per-user.LIMIT or booked.LIMIT
        #[arg(long, value_name = "FIELD", value_parser = quota::field, value_delimiter = ',')]
        unset: Vec<String>,
        /// Unset everything first
        #[arg(long, conflicts_with = "unset")]
        replace: bool,
        #[command(flatten)]
        fields: QuotaArgs,
    },
    /// List tenants, with what they hold and the quota in force
    #[command(after_help = EXAMPLES)]
    List,
    /// Remove a tenant's own quota
    #[command(after_help = EXAMPLES)]
    Remove {
        /// The tenant, or '*'
        #[arg(value_parser = flags::text)]
        tenant: String,
    },
}

pub async fn run(Args { action, connection }: Args) -> anyhow::Result<()> {
    match action {
        Action::Set { tenant, unset, replace, fields } => {
            let unset: Vec<_> = unset.into_iter().map(|field| fields.unset(field)).collect();
            let fields = fields.into_quota()?;
            if fields == pb::Quota::default() && unset.is_empty() {
                return Err(bad_input(if replace {
                    "--replace needs a limit, such as --cpus 64; `allot quota remove` removes them all"
                } else {
                    "nothing is to change; give a limit such as --cpus 64, or --unset"
                }));
            }
            let change = QuotaChange::new().set(fields).replace(replace);
            set(&tenant, &unset.into_iter().fold(change, QuotaChange::unset), &connection).await?;
        }
        Action::Remove { tenant } => set(&tenant, &QuotaChange::new().replace(true), &connection).await?,
        Action::List => match connection.client().tenants().await? {
            tenants if connection.json => json::print(&tenants)?,
            tenants if tenants.is_empty() => {
                let set = hint::command("quota set TENANT --cpus 64", &connection.brokers);
                output::note(format_args!("No tenant has a quota or has had a grant. Set one with: {set}"));
            }
            tenants => output::print_line(table::columns(HEADER, tenants.iter().map(row)))?,
        },
    }
    Ok(())
}

async fn set(tenant: &str, change: &QuotaChange, connection: &ClientArgs) -> anyhow::Result<()> {
    let quota = match connection.client().set_quota(tenant, change).await {
        Err(Error::Invalid(it)) => return Err(bad_input(printable(&quota::blame(&it.message)))),
        set => set?,
    };
    if connection.json {
        return output::print_json(&serde_json::json!({ "name": tenant, "quota": Json(&quota) }));
    }
    let (tenant, shown) = (printable(tenant), quota.as_ref().map(quota::shown).unwrap_or_default());
    let fields: Vec<_> = shown.iter().map(|(flag, value)| (flag.as_str(), value.clone())).collect();
    output::print_line(match quota {
        Some(_) => human::section(&format!("The quota of {tenant}"), &table::fields(&fields)),
        None => format!("{tenant} has no quota of its own"),
    })
}

fn row(tenant: &pb::Tenant) -> [String; HEADER.len()] {
    let holdings = |holdings: &Option<pb::Holdings>| {
        let pb::Holdings { amounts, pools, allocations } = holdings.clone().unwrap_or_default();
        let count = human::nonzero(allocations, |count| human::plural(count, "allocation"));
        human::join(" in ", [human::amounts_and_pools(amounts.as_ref(), &pools), count])
    };
    [
        tenant.name.clone(),
        human::when(tenant.share > 0.0, &format!("{:.3}", tenant.share)),
        holdings(&tenant.held),
        holdings(&tenant.borrowed),
        tenant.in_force.as_ref().map(quota::in_a_line).unwrap_or_default(),
    ]
}
