use std::num::NonZeroU32;

use super::*;

fn tenant(name: &str, keys: &[&str]) -> Tenant {
    let api_keys = keys.iter().map(|&key| key.into()).collect();
    Tenant { name: name.into(), api_keys, ..Tenant::default() }
}

fn access(tenants: &[Tenant], operator_keys: &[&str]) -> Access {
    let operator_keys = operator_keys.iter().map(|&key| key.into()).collect();
    Access { tenants: tenants.to_vec(), operator_keys }
}

#[test]
fn a_key_names_its_owner_and_nothing_else_gets_in() {
    let listed = [tenant("red", &["r1", "r2"]), tenant("blue", &["b1"])];
    let tenants = Tenants::new(&access(&listed, &["o1"])).unwrap();
    assert_eq!(tenants.authenticate(Some("r2")).unwrap(), "red");
    assert_eq!(tenants.authenticate(Some("b1")).unwrap(), "blue");
    for key in [None, Some(""), Some("r"), Some("r11"), Some("red"), Some("o1")] {
        assert_eq!(tenants.authenticate(key), None);
        assert_eq!(tenants.is_operator(key), key == Some("o1"));
    }
    assert!(!tenants.is_operator(Some("r1")));
}

#[test]
fn everyone_is_an_operator_only_where_nobody_has_a_key() {
    let open = Tenants::default();
    let guarded = Tenants::new(&access(&[], &["o1"])).unwrap();
    let shut = Tenants::new(&access(&[tenant("red", &["r1"])], &[])).unwrap();
    for key in [None, Some("r1")] {
        assert_eq!(open.authenticate(key).unwrap(), "default");
        assert_eq!(guarded.authenticate(key).unwrap(), "default");
        assert!(open.is_operator(key) && !guarded.is_operator(key) && !shut.is_operator(key));
    }
    assert!(matches!(guarded.replace(&Access::default()), Err(TenantsError::WouldOpen(_))));
}

#[test]
fn a_set_that_is_ambiguous_or_unusable_changes_nothing() {
    let red = tenant("red", &["r1"]);
    let beside_red = |second| access(&[red.clone(), second], &[]);
    let quota = Quota { pool_bytes: Some(1), pin_bytes: Some(2) };
    let cases = [
        (beside_red(tenant("", &["k"])), "`name` \"\" is empty"),
        (beside_red(tenant("red", &["k"])), "two tenants"),
        (beside_red(tenant("blue", &[])), "has no key"),
        (beside_red(tenant("blue", &["k", ""])), "\"blue\" is empty"),
        (beside_red(tenant("blue", &["k", "k "])), "not printable"),
        (beside_red(tenant("blue", &["k", "r1"])), "\"blue\" is already in use"),
        (beside_red(Tenant { quota, ..tenant("blue", &["k"]) }), "`pin_bytes`"),
        (access(&[tenant("blue", &["k"])], &["k"]), "`operator_keys` is already in use"),
        (access(&[], &["k"]), "lets anyone in"),
    ];
    let tenants = Tenants::new(&access(std::slice::from_ref(&red), &[])).unwrap();
    for (bad, expected) in cases {
        let refusal = tenants.replace(&bad).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
        assert_eq!(tenants.authenticate(Some("r1")).unwrap(), "red");
        assert_eq!(tenants.authenticate(Some("k")), None);
    }
}

#[test]
fn a_new_key_replaces_the_old_and_does_not_refill_the_rate() {
    let rate = Some(Rate { per_minute: NonZeroU32::MIN, burst: NonZeroU32::MIN });
    let with_key = |key| access(&[Tenant { rate, ..tenant("red", &[key]) }], &[]);
    let (tenants, now) = (Tenants::new(&with_key("old")).unwrap(), Instant::now());
    tenants.admit("red", now).unwrap();

    tenants.clone().replace(&with_key("new")).unwrap();
    assert_eq!(tenants.authenticate(Some("old")), None);
    assert_eq!(tenants.authenticate(Some("new")).unwrap(), "red");
    assert_eq!(tenants.admit("red", now).unwrap_err().wait.as_secs(), 60);
}
