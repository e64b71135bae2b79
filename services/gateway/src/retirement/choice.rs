//! Works out which gateways an operator has asked to drain.

use hearth_cluster::Replica;
use hearth_proto::v1::retire_gateways_request::Choice;

use crate::error::Error;

/// Picks the gateways that are to leave. At least one stays.
pub fn choose(all: &[Replica], choice: &Choice) -> Result<Vec<Replica>, Error> {
    let chosen: Vec<_> = all.iter().filter(|replica| is_meant(replica, choice)).cloned().collect();
    if let Choice::Name(name) = choice
        && chosen.len() != 1
    {
        let addresses: Vec<_> = all.iter().map(|replica| replica.address.as_str()).collect();
        return Err(Error::Invalid(format!(
            "{name:?} names {} of this model's gateways, which are at {}",
            chosen.len(),
            addresses.join(", ")
        )));
    }
    if chosen.len() == all.len() {
        return Err(Error::Invalid("no gateway would be left to take the sessions".to_owned()));
    }
    Ok(chosen)
}

fn is_meant(Replica { id, address, .. }: &Replica, choice: &Choice) -> bool {
    let host = address.rsplit_once(':').map_or(address.as_str(), |(host, _)| host);
    let label = host.split_once('.').map_or(host, |(label, _)| label);
    match choice {
        Choice::Name(name) => [id, address, host, label].contains(&name.as_str()),
        Choice::Keep(count) => {
            let ordinal = label.rsplit_once('-').and_then(|(_, digits)| digits.parse().ok());
            ordinal.is_some_and(|ordinal: u32| ordinal >= *count)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_one_gateway_and_a_count_means_the_higher_ordinals() {
        let all = [("a", "gate-0.set:7"), ("b", "gate-1.set:7"), ("c", "gate-10.set:7")];
        let all = all.map(|(id, address)| Replica {
            id: id.into(),
            model: "model".into(),
            address: address.into(),
        });
        let ids = |choice| {
            let chosen = choose(&all, &choice).ok()?;
            Some(chosen.into_iter().map(|replica| replica.id).collect::<String>())
        };
        for name in ["b", "gate-1", "gate-1.set", "gate-1.set:7"] {
            assert_eq!(ids(Choice::Name(name.into())).unwrap(), "b");
        }
        assert_eq!(ids(Choice::Name("gate".into())), None);
        let kept = [0, 1, 2, 11].map(|count| ids(Choice::Keep(count)));
        assert_eq!(kept, [None, Some("bc".into()), Some("c".into()), Some(String::new())]);
    }
}
