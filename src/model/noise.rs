//! How large a change between two sides must be before it is taken for real.

/// A change of fewer standard deviations of sampling than this is noise. Many rows are tested at once,
/// so the usual two would raise false alarms in every comparison.
const SIGNIFICANT: f64 = 3.0;

/// The amount that each run of a side has of something, and what one of its samples stands for.
#[derive(Clone, Copy)]
pub struct Measured<'m> {
    pub amounts: &'m [f64],
    pub periods: &'m [f64],
}

impl<'m> Measured<'m> {
    /// Splits the figures of all runs, of which the first this many are the `old` side's.
    pub fn sides(amounts: &'m [f64], periods: &'m [f64], old: usize) -> [Self; 2] {
        [0..old, old..amounts.len()]
            .map(|runs| Self { amounts: &amounts[runs.clone()], periods: &periods[runs] })
    }

    pub fn mean(&self) -> f64 {
        self.amounts.iter().sum::<f64>() / self.runs()
    }

    fn runs(&self) -> f64 {
        self.amounts.len() as f64
    }

    /// This is the variance of the mean. A count of samples has a variance as large as itself.
    fn sampling_variance(&self) -> f64 {
        let each = self.amounts.iter().zip(self.periods).map(|(amount, period)| amount * period);
        each.sum::<f64>() / self.runs().powi(2)
    }

    fn squared_deviations(&self) -> f64 {
        let mean = self.mean();
        self.amounts.iter().map(|amount| (amount - mean).powi(2)).sum()
    }
}

/// Returns the largest difference of the two means that sampling explains, or that the spread between
/// the runs does in Student's t-test at 99%.
pub fn noise([old, new]: [Measured; 2]) -> f64 {
    let sampling = SIGNIFICANT * (old.sampling_variance() + new.sampling_variance()).sqrt();
    let freedom = (old.amounts.len() + new.amounts.len()).saturating_sub(2);
    if freedom == 0 {
        return sampling;
    }
    let variance = (old.squared_deviations() + new.squared_deviations()) / freedom as f64;
    sampling
        .max(t_quantile(freedom) * (variance * (old.runs().recip() + new.runs().recip())).sqrt())
}

/// Returns the 99.5% quantile of Student's distribution with this many degrees of `freedom`.
fn t_quantile(freedom: usize) -> f64 {
    const FIRST: [f64; 8] = [63.657, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355];
    // This is the Cornish-Fisher expansion, which is close enough after those.
    let inverse = (freedom as f64).recip();
    let expanded = 2.5758 + inverse * (4.9165 + inverse * (8.8348 + inverse * 12.14));
    FIRST.get(freedom - 1).copied().unwrap_or(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quantiles_are_those_of_the_tables() {
        for (freedom, expected) in [(9, 3.250), (14, 2.977), (30, 2.750), (120, 2.617)] {
            assert!((t_quantile(freedom) - expected).abs() < 0.003, "{freedom}");
        }
    }

    #[test]
    fn runs_that_spread_by_a_tenth_seldom_differ_but_do_when_one_side_is_a_third_slower() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut alarms = |factor: f64| {
            let differs = |_: &u32| {
                // Twelve uniform numbers add up to a nearly normal one, with a variance of 1.
                let mut run = |_| 0.4 + 0.1 * (0..12).map(|_| random.f64()).sum::<f64>();
                let (old, new) =
                    ([0; 8].map(&mut run), [0; 8].map(&mut run).map(|time| time * factor));
                let sides = [&old, &new].map(|amounts| Measured { amounts, periods: &[0.001; 8] });
                sides[1].mean() - sides[0].mean() > noise(sides)
            };
            (0..1000).filter(differs).count()
        };
        assert!(alarms(1.0) <= 10 && alarms(1.3) >= 950);
    }
}
