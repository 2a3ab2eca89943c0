//! A map from each key to a set, which forgets keys whose sets are empty.

use std::collections::{BTreeMap, BTreeSet};

pub struct MultiMap<K, V>(BTreeMap<K, Values<V>>);

/// Most keys have one value, and the smallest tree has room for eleven.
enum Values<V> {
    One(V),
    Many(BTreeSet<V>),
}

impl<V> Values<V> {
    fn iter(&self) -> impl Iterator<Item = &V> {
        let (one, many) = match self {
            Self::One(value) => (Some(value), None),
            Self::Many(values) => (None, Some(values)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> MultiMap<K, V> {
    pub fn set(&mut self, key: &K, value: &V, present: bool) {
        let Some(values) = self.0.get_mut(key) else {
            return self.0.extend(present.then(|| (key.clone(), Values::One(value.clone()))));
        };
        let is_emptied = match values {
            Values::One(only) if present && only != value => {
                *values = Values::Many([only.clone(), value.clone()].into());
                false
            }
            Values::One(only) => !present && only == value,
            Values::Many(all) if present => {
                all.insert(value.clone());
                false
            }
            Values::Many(all) => all.remove(value) && all.is_empty(),
        };
        if is_emptied {
            self.0.remove(key);
        }
    }

    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        self.0.get(key).into_iter().flat_map(Values::iter)
    }

    pub fn has(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn starting_at(&self, first: K) -> impl Iterator<Item = (&K, impl Iterator<Item = &V>)> {
        self.0.range(first..).map(|(key, values)| (key, values.iter()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_set_of_pairs_would() {
        let (mut random, mut index, mut pairs) =
            (fastrand::Rng::with_seed(1), MultiMap::default(), BTreeSet::new());
        for _ in 0..2000 {
            let (key, value, present) = (random.u8(..3), random.u8(..3), random.bool());
            index.set(&key, &value, present);
            _ = if present { pairs.insert((key, value)) } else { pairs.remove(&(key, value)) };
            let held = index.keys().flat_map(|key| index.get(key).map(|value| (*key, *value)));
            assert!(held.eq(pairs.iter().copied()));
            assert_eq!(index.has(&key), pairs.iter().any(|pair| pair.0 == key));
        }
    }
}
