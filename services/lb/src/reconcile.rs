//! Reconciles one Service. Each run makes at most one write to Octavia, and waits by asking to run again.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use kuryr_cloud::octavia::Collection;
use kuryr_config::{GroupsDriver, ProjectDriver};
use kuryr_proto::{Kind, ObjectName, Service};
use kuryr_runtime::{controller::queue::Outcome, k8s::events::Subject};
use tokio::time::Instant;

use crate::{
    Lb,
    balancer::{Address, Claim},
    desired::{Exposure, Notes, Vip, desire, parse_ip},
    guard::limit_sources,
    marks::is_marked,
    memory::{Memory, Turn},
    need::Need,
    plan::{self, Tree, Write, bodies::Bodies, provider_name},
    record::{self, Record},
    survey::{NoBalancers, Survey},
    view::ServiceView,
};

/// How long a new Service waits for its first EndpointSlice, so that one call can carry its members.
const FIRST_SLICE: Duration = Duration::from_secs(1);
/// How long the original's limits on a listener stay, while policy has yet to say what replaces them.
const FIRST_GUARD: Duration = Duration::from_secs(60);
/// OVN's provider learns of a floating IP from a database event, after Neutron has answered.
const FLOATING_IP_SETTLE: Duration = Duration::from_secs(1);

pub fn is_api_service(name: &ObjectName) -> bool {
    name.namespace == "default" && name.name == "kubernetes"
}

impl Lb {
    pub(crate) fn memory(&self, name: &ObjectName) -> Arc<tokio::sync::Mutex<Memory>> {
        self.memories.lock().entry(name.clone()).or_default().clone()
    }

    pub(crate) async fn reconcile(self: Arc<Self>, name: ObjectName) -> Outcome {
        let view = self.view.lock().get(&name);
        let mut need = view.service.as_ref().map(|it| Need::of(it, &self.config)).unwrap_or_default();
        // These concern every load balancer, and this is the Service that every cluster has.
        if is_api_service(&name)
            && let Some(survey) = self.survey.lock().await.as_ref().filter(|it| !it.problems.is_empty())
        {
            need.notes.insert("KuryrServiceNetworkProblem", survey.problems.clone());
        }
        // A record that is another Service's is dealt with first.
        let stale = view.record.as_ref().map(|record| record.service_uid.as_str()).filter(|uid| {
            let is_own =
                |service: &Service| *uid == service.uid || (uid.is_empty() && need.balancer.is_some());
            !view.service.as_ref().is_some_and(is_own)
        });
        let held = view.service.as_ref().filter(|service| {
            service.has_finalizer
                || view.record.is_some()
                || need != Need::default()
                || self.memories.lock().contains_key(&name)
        });
        let (Some(tenure), Some(uid)) =
            (self.shards.tenure(&name.to_string()), stale.or(held.map(|service| service.uid.as_str())))
        else {
            self.memories.lock().remove(&name);
            self.metrics.forget(&name);
            return Ok(None);
        };
        let service = view.service.as_ref().filter(|service| service.uid == uid);
        let memory = self.memory(&name);
        let mut memory = memory.lock().await;
        memory.enter(tenure, uid);
        let mut record = Record::new(&self.client, &name, uid, view.record.clone(), service);
        let outcome = match service {
            Some(service) => self.serve(service, &mut need, &view, &mut record, &mut memory).await,
            None => self.release(None, &mut record, &mut memory).await,
        };
        if let Some(written) = record.stored.filter(|written| Some(written) != view.record.as_ref()) {
            let version = written.resource_version;
            self.view.lock().wrote(&name, view.record.as_ref(), written);
            self.versions.wrote(Kind::KuryrLoadBalancer, &name.namespace, &name.name, version);
        }
        memory.problem = outcome.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
        if let Some(service) = service.filter(|_| outcome.is_err()) {
            let reason = if need.balancer.is_some() { "KuryrEnsureLBError" } else { "KuryrReleaseLBError" };
            self.events.warning(Subject::service(service), reason, memory.problem.clone());
        }
        if memory.goes_without && memory.noted.is_empty() {
            self.memories.lock().remove(&name);
        }
        outcome
    }

    /// Gives the Service a load balancer, or takes away the one that it is not to have.
    async fn serve(
        &self,
        service: &Service,
        need: &mut Need,
        view: &ServiceView,
        record: &mut Record<'_>,
        memory: &mut Memory,
    ) -> Outcome {
        memory.goes_without = false;
        if let Some((_, cluster_ip)) = need.balancer {
            match self.survey().await {
                Ok(survey) => {
                    self.check_subnet(cluster_ip, &survey, record, memory).await?;
                    if let Some(vip) = need.place(&survey) {
                        let wait = self.ensure(service, vip, &need.notes, view, record, memory).await?;
                        return Ok(wait.into_iter().chain(memory.pace.next_look()).min());
                    }
                }
                // A load balancer that it has stays, until the settings or the catalog are mended.
                Err(error) if error.is::<NoBalancers>() && record.stored.is_none() => {
                    need.refuse(&error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
        let has_strays = memory.has_stray_balancer || memory.has_stray_floating_ip;
        if (record.stored.is_some() || service.has_finalizer || has_strays)
            && let Some(wait) = self.release(Some(service), record, memory).await?
        {
            return Ok(Some(wait));
        }
        self.metrics.forget(record.name);
        self.send_notes(service, need.notes.clone(), record.name, memory);
        memory.goes_without = true;
        Ok(None)
    }

    /// A load balancer on a cluster IP outside the service subnet shows that the setting is wrong, and that must
    /// not cost every Service its load balancer.
    async fn check_subnet(
        &self,
        cluster_ip: IpAddr,
        survey: &Survey,
        record: &Record<'_>,
        memory: &Memory,
    ) -> Result<()> {
        let recorded = record.balancer_id();
        if survey.vip(cluster_ip).is_none() && !recorded.is_empty() && memory.tree.is_none() {
            let balancer = self.octavia.load_balancer(&recorded).await?;
            if balancer.is_some_and(|it| parse_ip(&it.vip_address) == Some(cluster_ip)) {
                bail!("{}, though its load balancer {recorded} has it", survey.outside(cluster_ip));
            }
        }
        Ok(())
    }

    async fn ensure(
        &self,
        service: &Service,
        address: Vip,
        notes: &Notes,
        view: &ServiceView,
        record: &mut Record<'_>,
        memory: &mut Memory,
    ) -> Outcome {
        let mut survey = self.survey().await?;
        let gated = self.gates.backends(record.name);
        let slices = memory.pace.admit(&gated, &view.slices);
        // The namespace's arrival queues the Service again.
        let Some(project) = self.project_of(&service.namespace)? else { return Ok(None) };
        // A deleted record is made anew, unless it may be all that leads back to an unmarked floating IP.
        if record.stored.as_ref().is_some_and(|stored| stored.deleting && stored.floating_ip.is_none()) {
            return record.remove().await.map(|()| None);
        }
        // A new record for a Service that vanished with the old one would lead past the sweep's brake.
        if record.stored.is_none() && service.has_finalizer && !record.service_exists().await? {
            return Ok(Some(FIRST_SLICE));
        }
        // The API server would put this Service straight back, so a finalizer would only hold it up.
        if !service.has_finalizer && !is_api_service(record.name) {
            record.set_finalizer(true).await?;
        }
        let recorded = record.balancer_id();
        let claim = Claim {
            service_uid: &service.uid,
            vip: Some(&address),
            recorded: &recorded,
            borrows: is_api_service(record.name),
        };
        let tree = match memory.tree.clone() {
            Some(tree) => Some(tree),
            None => self.observe(&claim, memory).await?,
        };
        self.metrics.show(record.name, tree.as_ref());
        let borrowed = tree.as_ref().is_some_and(|tree| claim.is_borrowed(&tree.balancer));
        // An existing load balancer changes its provider only on the operator's word.
        let keeps_provider = borrowed || self.config.kubernetes.octavia_provider.is_none();
        let kept =
            tree.as_ref().filter(|_| keeps_provider).map(|tree| provider_name(&tree.balancer.provider));
        let provider = &kept.unwrap_or(&survey.provider).to_owned();
        let desire = |survey: &Survey| {
            desire(service, address.clone(), slices.values(), &self.config, survey, provider)
        };
        let mut desired = desire(&survey);
        // A namespace's subnet can be newer than the survey. An address that no subnet has costs one look.
        if !desired.unplaced.is_subset(&memory.unplaced) {
            survey = self.survey_after(&survey).await?;
            desired = desire(&survey);
        }
        memory.unplaced.clone_from(&desired.unplaced);
        if borrowed && desired.listeners.iter().any(|listener| !listener.allowed.is_empty()) {
            let cause = "no floating IP, because loadBalancerSourceRanges are not set on an installer's load balancer";
            desired.notes.insert("KuryrFloatingIPWithheld", vec![cause.to_owned()]);
            desired.exposure = Exposure::None;
        }
        if !borrowed
            && view.guard.is_none()
            && tree.as_ref().is_some_and(|tree| self.is_guarded_by_original(tree))
        {
            let waited = memory.first_seen.get_or_insert_with(Instant::now).elapsed();
            if let Some(left) = FIRST_GUARD.checked_sub(waited) {
                return Ok(Some(left));
            }
        }
        let guarded = !borrowed && limit_sources(&mut desired, service, view.guard.as_ref());
        // Before any listener opens.
        if !guarded || tree.is_none() {
            memory.guarded = None;
            record.set_guarded(&BTreeSet::new()).await?;
        }
        if let Some(tree) = tree.as_ref().filter(|tree| tree.pending().is_none() && !gated.is_empty()) {
            let members = memory.pace.step(&gated, &view.slices, &mut desired, tree);
            self.vouch(record.name, &members, &mut memory.pace).await;
        }
        let bodies = self.bodies(provider, &project, &survey, service);
        let spec =
            || record::spec(service, &desired, &bodies, &self.config.neutron_defaults.pod_security_groups);
        let mut notes = notes.clone();
        for (reason, causes) in &desired.notes {
            notes.entry(reason).or_default().extend_from_slice(causes);
        }
        self.send_notes(service, notes, record.name, memory);
        record.reserve(spec(), &desired).await?;
        // Closing does not wait for the load balancer.
        if desired.exposure == Exposure::None
            && (record.floating_ip().is_some() || memory.has_stray_floating_ip)
        {
            self.withdraw(record, Exposure::None).await?;
            (memory.floating, memory.has_stray_floating_ip) = (None, false);
        }

        let Some(tree) = &tree else {
            let left =
                FIRST_SLICE.saturating_sub(memory.first_seen.get_or_insert_with(Instant::now).elapsed());
            if view.slices.is_empty() && !left.is_zero() {
                return Ok(Some(left));
            }
            let id = self.create(&desired, &bodies, memory).await?;
            tracing::info!("Service {}: creating the load balancer {id}", record.name);
            memory.pending_since = None;
            return Ok(Some(memory.next_poll()));
        };
        if let Some(state) = tree.pending() {
            return Ok(Some(self.wait_for(service, &tree.balancer.id, state, memory)));
        }
        if borrowed && tree.has_failed() {
            memory.tree = None;
            bail!("the installer's load balancer {} is in ERROR; repair or delete it", tree.balancer.id);
        }
        let writes = if borrowed { plan::writes_to_borrowed } else { plan::writes }(&desired, tree, &bodies);
        let turn = memory.choose(&writes);
        // A listener that Octavia will not tighten admits too many, so the backends must stop trusting it.
        if memory.refused.iter().any(|(write, _)| write.limits_sources() && writes.contains(write)) {
            memory.guarded = None;
            record.set_guarded(&BTreeSet::new()).await?;
        }
        // Members may never stand still, and the record and the floating IP cannot wait for that.
        let only_members =
            writes.iter().all(|write| write.pool().is_some() || (guarded && write.limits_sources()));
        let mut published = Ok(());
        if (!matches!(turn, Turn::Make(_)) || (only_members && memory.publishing_is_overdue()))
            && !tree.has_failed()
        {
            record.describe(spec(), &desired, tree).await?;
            if guarded
                && !writes.iter().any(Write::limits_sources)
                && memory.guarded.as_ref() != Some(&tree.balancer.updated_at)
            {
                record.set_guarded(&self.amphora_addresses(&tree.balancer).await?).await?;
                memory.guarded = Some(tree.balancer.updated_at.clone());
            }
            // A listener whose sources could not be limited must not be reachable from outside.
            let exposure = if writes.iter().any(Write::limits_sources) && !service.source_ranges.is_empty() {
                Exposure::None
            } else {
                desired.exposure
            };
            published = self.settle_floating_ip(record, exposure, &project, tree, memory).await;
            memory.published = Some(Instant::now());
            if let Err(error) = &published {
                self.events.warning(Subject::service(service), "KuryrFloatingIPError", format!("{error:#}"));
            }
            if recorded != tree.balancer.id {
                let message =
                    format!("the load balancer {} serves {}", tree.balancer.id, tree.balancer.vip_address);
                self.events.normal(Subject::service(service), "KuryrEnsuredLB", message);
            }
        }
        match turn {
            Turn::Make(write) => self.make(service, tree, write, memory).await,
            Turn::Wait(wait, why) => {
                self.events.warning(Subject::service(service), "KuryrEnsureLBError", why);
                Ok(Some(wait))
            }
            Turn::Refused(why) => Err(anyhow!(why)),
            Turn::Done => published.map(|()| None),
        }
    }

    fn is_guarded_by_original(&self, tree: &Tree) -> bool {
        self.config.kubernetes.groups_driver == GroupsDriver::Policy
            && !is_marked(&tree.balancer.description)
            && tree
                .listeners
                .iter()
                .any(|listener| !listener.allowed_cidrs.is_empty() || !listener.admin_state_up)
    }

    fn project_of(&self, namespace: &str) -> Result<Option<String>> {
        let (view, driver) = (self.view.lock(), self.config.kubernetes.service_project_driver);
        let namespace = view.namespaces.get(namespace);
        if namespace.is_none() && driver == ProjectDriver::Annotation {
            return Ok(None);
        }
        let annotation = namespace.and_then(|namespace| namespace.project.as_deref());
        self.config.neutron_defaults.project_of(driver, annotation).map(Some).map_err(|why| anyhow!(why))
    }

    fn bodies<'a>(
        &'a self,
        provider: &'a str,
        project: &'a str,
        survey: &Survey,
        service: &Service,
    ) -> Bodies<'a> {
        Bodies {
            provider,
            version: survey.version,
            project,
            description: self.marks.of_balancer(&service.uid),
            tags: &self.marks.tags,
        }
    }

    async fn observe(&self, claim: &Claim<'_>, memory: &mut Memory) -> Result<Option<Tree>> {
        let found = self.find(claim, memory).await?;
        let Some(own) = found.own else {
            return match found.rival {
                None => Ok(None),
                Some(rival) => Err(anyhow!(
                    "the load balancer {} ({:?}) has the cluster IP {}, and is not this Service's",
                    rival.id,
                    rival.name,
                    rival.vip_address
                )),
            };
        };
        let tree = self.read(own).await?;
        if tree.pending().is_none() {
            (memory.tree, memory.pending_since) = (Some(tree.clone()), None);
        }
        Ok(Some(tree))
    }

    fn send_notes(&self, service: &Service, notes: Notes, name: &ObjectName, memory: &mut Memory) {
        for (reason, causes) in
            notes.iter().filter(|(reason, causes)| memory.noted.get(*reason) != Some(causes))
        {
            tracing::warn!("Service {name}: {}", causes.join("; "));
            self.events.warning(Subject::service(service), reason, causes.join("; "));
        }
        memory.noted = notes;
    }

    fn wait_for(&self, service: &Service, id: &str, state: &str, memory: &mut Memory) -> Duration {
        let (pause, stall) = self.await_balancer(id, state, memory);
        if let Some(message) = stall {
            self.events.warning(Subject::service(service), "KuryrLoadBalancerStuck", message);
        }
        pause
    }

    async fn make(&self, service: &Service, tree: &Tree, write: &Write, memory: &mut Memory) -> Outcome {
        let id = &tree.balancer.id;
        if let Write::Rebuild(reason) = write {
            let message = format!("deleting the load balancer {id} to make it anew, because {reason}");
            tracing::warn!("Service {}/{}: {message}", service.namespace, service.name);
            self.events.warning(Subject::service(service), "KuryrRebuildLB", message);
        }
        self.attempt(id, write, memory).await.map(Some)
    }

    async fn settle_floating_ip(
        &self,
        record: &mut Record<'_>,
        exposure: Exposure,
        project: &str,
        tree: &Tree,
        memory: &mut Memory,
    ) -> Result<()> {
        let port = &tree.balancer.vip_port_id;
        let settled = (exposure, port.clone(), record.floating_ip());
        if memory.floating.as_ref() != Some(&settled) && (exposure != Exposure::None || settled.2.is_some()) {
            let ip = self.expose(record, exposure, project, port).await?;
            if ip.as_ref().is_some_and(|ip| !record.is_published(&ip.ip_addr)) {
                tokio::time::sleep(FLOATING_IP_SETTLE).await;
            }
            (memory.floating, memory.has_stray_floating_ip) = (Some((exposure, port.clone(), ip)), false);
        }
        match record.floating_ip() {
            Some(ip) => record.publish(&ip.ip_addr).await,
            None => Ok(()),
        }
    }

    /// Works from any partial state, and without the Service.
    async fn release(
        &self,
        service: Option<&Service>,
        record: &mut Record<'_>,
        memory: &mut Memory,
    ) -> Outcome {
        // If the record is gone too, the cluster has lost its state, and the sweep decides.
        if service.is_none() && (record.service_exists().await? || !record.exists().await?) {
            return Ok(Some(FIRST_SLICE));
        }
        if memory.floating.as_ref().is_none_or(|(exposure, ..)| *exposure != Exposure::None) {
            self.withdraw(record, Exposure::None).await?;
            memory.floating = Some((Exposure::None, String::new(), None));
        }
        let survey = match self.survey().await {
            Err(error) if error.is::<NoBalancers>() => None,
            survey => Some(survey?),
        };
        let addresses = record
            .stored
            .iter()
            .map(|stored| &stored.ip)
            .chain(service.iter().flat_map(|it| &it.cluster_ips));
        let addresses = BTreeSet::from_iter(addresses.filter_map(|text| parse_ip(text)));
        let place = |address| survey.as_ref().and_then(|it| it.vip(address).or_else(|| it.stand_in(address)));
        let vips: Vec<Vip> = addresses.into_iter().filter_map(place).collect();
        let (vip, recorded, uid) = (vips.first(), record.balancer_id(), record.service_uid.clone());
        let claim =
            Claim { service_uid: &uid, vip, recorded: &recorded, borrows: is_api_service(record.name) };
        memory.tree = None;
        if let Some(own) = self.find(&claim, memory).await?.own.filter(|own| !claim.is_borrowed(own)) {
            let state = &own.provisioning_status;
            if !state.starts_with("PENDING") {
                let write = Write::Delete(Collection::LoadBalancers, own.id.clone());
                if let Some(wait) = memory.hold(&write) {
                    return Ok(Some(wait));
                }
                tracing::info!("Service {}: deleting the load balancer {}", record.name, own.id);
                self.write(&own.id, write.clone()).await?;
                memory.wrote(write);
            }
            return Ok(Some(match service {
                Some(service) => self.wait_for(service, &own.id, state, memory),
                None => memory.next_poll(),
            }));
        }
        // The last create may have failed halfway.
        let project = self.project_of(&record.name.namespace).ok().flatten().unwrap_or_default();
        if self.clear_addresses(&vips, &project, memory).await? == Address::Leftover {
            return Ok(Some(FIRST_SLICE));
        }
        record.remove().await?;
        if service.is_some_and(|service| service.has_finalizer) {
            record.set_finalizer(false).await?;
        }
        *memory = Memory::default();
        Ok(None)
    }
}
